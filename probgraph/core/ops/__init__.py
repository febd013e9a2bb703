"""Array operations. Each op is one record: type rule, lowering and derivative."""
