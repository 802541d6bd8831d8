tenure_test(core SOURCES model_test.cpp owner_test.cpp timeline_test.cpp)
