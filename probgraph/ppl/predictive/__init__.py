"""Drawing from a model's joint distribution over the fitted data and new data, given a fit.

A *space* is a set of axes that run over the same entries, such as a table's rows. Along each, the
*asked* entries are those that the user wants, fitted or new. The *working* entries are those that
are computed: the asked ones, or all fitted and new ones if they depend on each other.

A prediction goes through the modules in this order:

1. `spaces` and `dependence` read the graph: its spaces, and what is computed across them.
2. `request` reads the new data, and `matching` decides which of their entries were fitted. `data`
   runs these steps, and holds the result in the records of `entries`.
3. `fitted` gives the fitted entries their values, under any intervention. `formulas` and
   `extension` then add the new entries.
"""
