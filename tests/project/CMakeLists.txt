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

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md ${PROJECT_SOURCE_DIR}/README.md)
add_custom_command(OUTPUT manual.cpp DEPENDS extract_code.py ${pages}
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/extract_code.py manual.cpp ${pages})
add_library(manual_code OBJECT ${CMAKE_CURRENT_BINARY_DIR}/manual.cpp)
target_link_libraries(manual_code PRIVATE tenure tenure_cuda_headers tenure_dlpack_headers)
set_property(TARGET manual_code PROPERTY COMPILE_FLAGS "-O0 -w")
