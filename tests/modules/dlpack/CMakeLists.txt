tenure_test(dlpack SOURCES dlpack_test.cpp views_test.cpp)
tenure_test(handover CUDA SOURCES handover_test.cpp routes_test.cpp)
