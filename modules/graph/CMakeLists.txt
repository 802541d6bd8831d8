tenure_module(INTERFACE graph.cppm backend.cppm SOURCES graph.cpp)
