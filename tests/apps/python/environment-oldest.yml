# The oldest PyTorch that Tenure supports. `.ci/run all` runs the Python tests in it too.
name: tenure-tests-oldest
channels:
  - conda-forge
dependencies:
  - python=3.12
  - numpy=2
  - ml_dtypes
  - pytest=9
  - pytorch=2.4.1=cpu_generic*
