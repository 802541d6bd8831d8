tenure_module(
  INTERFACE tensor.cppm dtype.cppm layout.cppm view.cppm
  SOURCES foreign_memory.cpp layout.cpp view.cpp)

# The headers that kernels include.
target_include_directories(tenure PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
install(DIRECTORY include/tenure TYPE INCLUDE COMPONENT development)
