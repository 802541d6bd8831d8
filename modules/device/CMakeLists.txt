file(GLOB_RECURSE interfaces CONFIGURE_DEPENDS *.cppm)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
tenure_module(INTERFACE ${interfaces} SOURCES ${sources})
