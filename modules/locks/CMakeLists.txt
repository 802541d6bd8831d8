tenure_module(INTERFACE locks.cppm SOURCES locks.cpp)
