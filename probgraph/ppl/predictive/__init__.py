"""Drawing from a model's joint distribution over the fitted data and new data, given a fit.

The modules, in the order in which a prediction goes through them:

1. `spaces`, `dependence` and `statistics` read the graph: which axes run over the same rows, and
   what is computed across those.
2. `request` reads the new data. `matching` and `ordering` decide which of their rows were fitted,
   and where the others stand. `setting` runs these steps, and holds the result as `entries`.
3. `worlds` gives the fitted rows their values, under any intervention. `formulas` and `extension`
   then add the new rows.
"""
