"""Drawing from a model's joint distribution over the fitted data and new data, given a fit.

`spaces` reads which axes run over the same rows, and `dependence` what is computed across them.
`setting` takes the user's request, and `matching` decides which of its rows were fitted. `worlds`
then changes the values of fitted rows, and `extension` adds the new ones.
"""
