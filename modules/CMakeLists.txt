add_library(tenure SHARED)
add_library(tenure::tenure ALIAS tenure)

# Adds the current folder's module: what users import, what only its own units do, and those units.
function(tenure_module)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" "INTERFACE;INTERNAL;SOURCES")
  target_sources(tenure
    PUBLIC FILE_SET CXX_MODULES BASE_DIRS ${PROJECT_SOURCE_DIR}/modules FILES ${arg_INTERFACE}
    PRIVATE FILE_SET internal TYPE CXX_MODULES BASE_DIRS ${PROJECT_SOURCE_DIR}/modules
            FILES ${arg_INTERNAL}
    PRIVATE ${arg_SOURCES})
endfunction()

foreach(module core plugin tensor device dlpack graph compile)
  add_subdirectory(${module})
endforeach()
tenure_module(INTERFACE tenure.cppm)

target_compile_features(tenure PUBLIC cxx_std_20)
target_link_libraries(tenure PUBLIC Threads::Threads PRIVATE $<BUILD_LOCAL_INTERFACE:tenure_support>)
# Calls within the library go straight to it. It stays mapped, for its thread and exit handlers.
target_link_options(tenure PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
set_target_properties(tenure PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS tenure EXPORT tenure
        LIBRARY COMPONENT runtime
        FILE_SET CXX_MODULES DESTINATION ${CMAKE_INSTALL_DATADIR}/tenure/modules
                 COMPONENT development)

# GCC 15 misreads some of its own compiled modules when it loads them piece by piece.
target_compile_options(tenure PUBLIC $<$<CXX_COMPILER_ID:GNU>:-fno-module-lazy>)

tenure_optimise_whole(tenure)
