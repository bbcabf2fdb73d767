target_sources(thrud_objects PRIVATE
  attention_plan.cpp linear_plan.cpp platform.cpp quantised_linear_plan.cpp)
