# ChEES-HMC: hundreds of short chains in one program, which suits an accelerator.
defaults:
  - nuts
  - _self_

sampler: chees
draws: 100
chains: 256
