tenure_module(
  INTERFACE tensor.cppm dims.cppm dtype.cppm layout.cppm place.cppm view.cppm
  SOURCES dims.cpp dtype.cpp layout.cpp place.cpp tensor.cpp view.cpp)
