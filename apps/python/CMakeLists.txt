# A sanitizer's runtime cannot be loaded into a running interpreter, and one compiler is enough.
set(usual OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize"
   AND (SKBUILD OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU))
  set(usual ON)
endif()
option(TENURE_BUILD_PYTHON "Build the Python package" ${usual})

install(DIRECTORY include/tenure TYPE INCLUDE COMPONENT development)
if(NOT TENURE_BUILD_PYTHON)
  return()
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c
                        "import sysconfig; print(sysconfig.get_config_var('Py_GIL_DISABLED') or 0)"
                COMMAND_ERROR_IS_FATAL ANY OUTPUT_VARIABLE free_threaded
                OUTPUT_STRIP_TRAILING_WHITESPACE)
if(free_threaded)
  message(FATAL_ERROR "Free-threaded Python is not supported: Tenure's package relies on the GIL "
          "and on the stable ABI. In place of ${Python_EXECUTABLE}, use a build of Python that has "
          "the GIL. To build only the C++ library, set TENURE_BUILD_PYTHON to OFF.")
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule
             GLOBAL)
set(TENURE_PYTHON ${Python_EXECUTABLE} CACHE INTERNAL "")
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir COMMAND_ERROR_IS_FATAL ANY
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 2.12 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(tenure_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN tenure
                    ${sources})
set_target_properties(nanobind-static-abi3 PROPERTIES CXX_SCAN_FOR_MODULES OFF)
target_compile_options(nanobind-static-abi3 PRIVATE -w)
# Without the options that nanobind adds, the modules need not be compiled again for this target.
get_directory_property(options COMPILE_OPTIONS)
set_target_properties(tenure_python PROPERTIES COMPILE_OPTIONS "${options}"
                      COMPILE_FLAGS "-fno-strict-aliasing -fno-plt")
set_target_properties(nanobind-static-abi3 PROPERTIES INTERFACE_COMPILE_OPTIONS ""
                      INTERFACE_COMPILE_FEATURES "")
target_include_directories(tenure_python PRIVATE include)
target_link_libraries(tenure_python PRIVATE tenure tenure_support tenure_dlpack_headers)
set_target_properties(tenure_python PROPERTIES OUTPUT_NAME _tenure)
add_dependencies(tenure_python tenure_plugins)

file(GLOB files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS tenure/*.py*
     tenure/py.typed)
foreach(file IN LISTS files)
  configure_file(${file} ${PROJECT_BINARY_DIR}/python/${file} COPYONLY)
endforeach()

if(SKBUILD)
  set_target_properties(tenure_python PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS tenure_python DESTINATION tenure COMPONENT runtime)
  return()
endif()

tenure_bundle(tenure_python python/tenure)
set(in_bundle COMPONENT bundle EXCLUDE_FROM_ALL)
install(PROGRAMS run DESTINATION python ${in_bundle})
install(DIRECTORY tenure examples bench DESTINATION python ${in_bundle}
        FILES_MATCHING PATTERN *.py* PATTERN py.typed PATTERN __pycache__ EXCLUDE)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/tests/apps/python/ DESTINATION python/tests ${in_bundle}
        FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)

if(TENURE_BUILD_EXAMPLES)
  add_subdirectory(examples/extension)
  target_include_directories(fused_extension PRIVATE include)
  target_link_libraries(fused_extension PRIVATE tenure_dlpack_headers)
  tenure_bundle(fused_extension python)
endif()
