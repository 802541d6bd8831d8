tenure_module(INTERFACE plugin.cppm SOURCES registry.cpp)
