# Tests of the project itself: its layering, and the code in its manual.
find_package(Python3 3.11 COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  return()
endif()

add_test(NAME project.layering COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/layering.py
                                       ${PROJECT_SOURCE_DIR} ${CMAKE_NM}
                                       $<TARGET_OBJECTS:tenure> COMMAND_EXPAND_LISTS)

add_test(NAME project.quotes COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_quotes.py
                                     ${PROJECT_SOURCE_DIR})

# The examples of the manual and of the interfaces' comments are compiled, but not run.
set(docs ${PROJECT_SOURCE_DIR}/docs)
file(GLOB pages CONFIGURE_DEPENDS ${docs}/concepts/*.md ${docs}/guides/*.md)
file(GLOB_RECURSE interfaces ${PROJECT_SOURCE_DIR}/modules/*.cppm)
file(GLOB_RECURSE headers ${PROJECT_SOURCE_DIR}/modules/c/include/*)
function(tenure_gather_examples out)
  add_custom_command(OUTPUT ${out} DEPENDS extract_code.py ${pages} ${ARGN}
    COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/extract_code.py ${out} ${pages} ${ARGN})
endfunction()

tenure_gather_examples(manual.cpp ${interfaces})
add_library(manual_code OBJECT ${CMAKE_CURRENT_BINARY_DIR}/manual.cpp)
target_link_libraries(manual_code PRIVATE tenure tenure_cuda_headers tenure_dlpack_headers)
set_property(TARGET manual_code PROPERTY COMPILE_FLAGS "-O0 -w")

tenure_find_cuda_libraries(cublas cublas)
if(cublas)
  tenure_gather_examples(manual.cu ${headers})
  tenure_gather_examples(manual.c ${headers})
  tenure_compile_with_nvcc(cu_object ${CMAKE_CURRENT_BINARY_DIR}/manual.cu -w
                           -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
  tenure_compile_with_nvcc(c_object ${CMAKE_CURRENT_BINARY_DIR}/manual.c
                           -Xcompiler=-Werror=implicit-function-declaration)
  add_custom_target(manual_nvcc_code ALL DEPENDS ${cu_object} ${c_object})
endif()

# The bundle follows the tutorials on a GPU. That machine need not have a compiler of modules, so the
# programs of the modules' tutorial come ready built.
set(tutorial ${docs}/getting-started/modules.md)
add_custom_command(OUTPUT batch.cpp race.cpp DEPENDS tutorial.py ${tutorial}
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/tutorial.py ${tutorial} . files)
add_custom_target(tutorial_sources DEPENDS batch.cpp race.cpp)
foreach(name batch race)
  add_executable(tutorial_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  add_dependencies(tutorial_${name} tutorial_sources)
  target_link_libraries(tutorial_${name} PRIVATE tenure)
  set_property(TARGET tutorial_${name} PROPERTY OUTPUT_NAME ${name})
  tenure_bundle(tutorial_${name} tutorials/modules/build)
endforeach()
install(FILES tutorial.py ${tutorial} ${docs}/getting-started/nvcc.md ${docs}/getting-started/python.md
        DESTINATION tutorials COMPONENT bundle EXCLUDE_FROM_ALL)
