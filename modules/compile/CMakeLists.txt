tenure_module(INTERFACE compile.cppm SOURCES compile.cpp)
