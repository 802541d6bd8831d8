tenure_test(resources CUDA SOURCES conformance_test.cpp device_test.cpp memory_test.cpp)
