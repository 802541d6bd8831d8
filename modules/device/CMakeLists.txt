set(internal backend/image_reader.cppm memory/allocation.cppm order/checker.cppm order/footprint.cppm
             order/ordering.cppm)
file(GLOB_RECURSE interfaces RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.cppm)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM interfaces ${internal})
tenure_module(INTERFACE ${interfaces} INTERNAL ${internal} SOURCES ${sources})
