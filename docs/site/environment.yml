# The tools that `./dev docs` builds the site with.
name: tenure-docs
channels:
  - conda-forge
dependencies:
  - python=3.12
  - doxygen=1.18
  - sphinx=8
  - breathe=4.36
  - sphinx-autoapi=3
  - astroid=3
  - myst-parser=5
  - furo
