tenure_test(graph CUDA SOURCES build_test.cpp capture_test.cpp executable_test.cpp model_test.cpp
            native_test.cpp)
