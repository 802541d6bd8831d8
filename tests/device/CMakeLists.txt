tenure_test(device SOURCES founding_test.cpp host_test.cpp)

# On its own, because it replaces operator new.
tenure_test(allocation CUDA SOURCES allocation_test.cpp)
