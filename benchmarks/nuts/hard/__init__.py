"""Ten posteriors that cost their users minutes: mixed models, maps, smooths and a horseshoe."""
