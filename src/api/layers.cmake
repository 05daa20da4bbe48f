# Preparing and exporting weights.
target_sources(billfish_api_core PRIVATE matrix_checks.cpp preparation.cpp staging.cpp stamp.cpp widened.cpp)
