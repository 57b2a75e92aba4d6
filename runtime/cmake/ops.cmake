# The library of TensorFlow ops. It looks up TensorFlow's functions as it loads, so it links to none.
add_library(compressproj_op_sources OBJECT ${COMPRESSPROJ_OPS}/ops.cc)
target_include_directories(compressproj_op_sources PRIVATE src)

add_library(compressproj_ops MODULE
  $<TARGET_OBJECTS:compressproj_op_sources> ${compressproj_base_OBJECTS} ${compressproj_engine_OBJECTS})
set_target_properties(compressproj_ops PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(compressproj_ops PRIVATE ${CMAKE_DL_LIBS} ${linking})
