tenure_test(c CUDA SOURCES *_test.cpp)

# Each wrong launch must fail to compile, with its own message.
set(wrong "COUNT|all of its arguments" "BRACES|before its braces" "POINTER|converts to its type" "NUMBER|but no number"
          "MEMORY|no pointer" "STRUCT|does not convert" "HANDLE|holds a Tensor" "COPY|different types"
          "CAPTURE|captures nothing" "RESULT|no result")
foreach(case IN LISTS wrong)
  string(REGEX MATCH "^([A-Z]+)\\|(.*)" ignored ${case})
  add_test(NAME cu.refuses.${CMAKE_MATCH_1}
           COMMAND ${CMAKE_CXX_COMPILER} -std=c++17 -fsyntax-only -D${CMAKE_MATCH_1}
                   -I${PROJECT_SOURCE_DIR}/modules/c/include -I${PROJECT_SOURCE_DIR}/modules/tensor/include
                   -x c++ ${CMAKE_CURRENT_SOURCE_DIR}/wrong.cu)
  set_tests_properties(cu.refuses.${CMAKE_MATCH_1} PROPERTIES
                       PASS_REGULAR_EXPRESSION "error: static assertion failed[^\n]*tenure: [^\n]*${CMAKE_MATCH_2}")
endforeach()
