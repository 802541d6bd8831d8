tenure_test(random CUDA SOURCES *.cpp)
