tenure_test(core SOURCES collector_test.cpp model_test.cpp owner_test.cpp timeline_test.cpp)
