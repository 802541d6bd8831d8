tenure_example(demo demo.cpp)
