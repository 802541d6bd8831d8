add_library(tenure SHARED)
add_library(tenure::tenure ALIAS tenure)

# Adds the current folder's module: what users import, what only its own units do, and those units.
function(tenure_module)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" "INTERFACE;INTERNAL;SOURCES")
  # Interfaces are installed in the folders that they have here.
  foreach(file IN LISTS arg_INTERFACE)
    cmake_path(ABSOLUTE_PATH file)
    cmake_path(GET file PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE relative)
    string(MAKE_C_IDENTIFIER ${relative} set)
    target_sources(tenure PUBLIC FILE_SET ${set} TYPE CXX_MODULES BASE_DIRS ${folder} FILES ${file})
    set_property(TARGET tenure PROPERTY TENURE_FOLDER_OF_${set} ${relative})
  endforeach()
  target_sources(tenure
    PRIVATE FILE_SET internal TYPE CXX_MODULES BASE_DIRS ${PROJECT_SOURCE_DIR}/modules
            FILES ${arg_INTERNAL}
    PRIVATE ${arg_SOURCES})
endfunction()

foreach(module support locks core plugin inspection tensor device dlpack graph compile communication c)
  add_subdirectory(${module})
endforeach()
tenure_module(INTERFACE tenure.cppm)

target_compile_features(tenure PUBLIC cxx_std_20)
target_link_libraries(tenure PUBLIC Threads::Threads PRIVATE $<BUILD_LOCAL_INTERFACE:tenure_support>)
# Calls within the library go straight to it. It stays mapped, for its thread and exit handlers.
target_link_options(tenure PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
# The library has no SOVERSION, so that C and tenure::cu programs of every release go on loading it.
set_target_properties(tenure PROPERTIES INSTALL_RPATH "$ORIGIN")

set(interfaces "")
get_target_property(sets tenure INTERFACE_CXX_MODULE_SETS)
foreach(set IN LISTS sets)
  get_target_property(folder tenure TENURE_FOLDER_OF_${set})
  list(APPEND interfaces FILE_SET ${set} DESTINATION ${CMAKE_INSTALL_DATADIR}/tenure/${folder}
       COMPONENT development)
endforeach()
install(TARGETS tenure EXPORT tenure LIBRARY COMPONENT runtime ${interfaces})

# GCC 15 misreads some of its own compiled modules when it loads them piece by piece.
target_compile_options(tenure PUBLIC $<$<CXX_COMPILER_ID:GNU>:-fno-module-lazy>)

tenure_optimise_whole(tenure)
