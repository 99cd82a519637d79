towline_add_libraries(towline_job job application.cc attendee.cc host.cc job.cc placement.cc roster.cc
                      ../c/job.cc)
set_source_files_properties(../c/job.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

set(job_dependencies absl::cleanup absl::flat_hash_map absl::function_ref absl::str_format absl::strings)
if(TOWLINE_WITH_PMIX)
  target_sources(towline_job_static PRIVATE pmix_launcher.cc pmix_session.cc)
  list(APPEND job_dependencies PkgConfig::towline_pmix Threads::Threads)
else()
  target_sources(towline_job_static PRIVATE no_launcher.cc)
endif()
target_link_libraries(towline_job PUBLIC towline PRIVATE ${job_dependencies})
target_link_libraries(towline_job_static PUBLIC towline_static PRIVATE ${job_dependencies})
