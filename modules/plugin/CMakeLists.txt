tenure_module(
  INTERFACE plugin.cppm loader.cppm service.cppm
  INTERNAL library.cppm
  SOURCES library.cpp registry.cpp)
