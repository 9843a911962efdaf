# In the checkout: micromamba create -f environment.yml (or conda env create -f environment.yml)
name: minmax
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - -c constraints.txt
      - -e .[dev]
