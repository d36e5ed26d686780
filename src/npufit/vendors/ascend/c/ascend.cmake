if(NOT ACL_ROOT)
  # CANN's set_env.sh sets this.
  set(ACL_ROOT $ENV{ASCEND_HOME_PATH})
endif()
use_sdk(ACL
  HEADER acl/acl.h
  HEADER_FOLDERS include
  LIBRARY ascendcl
  LIBRARY_FOLDERS lib64 lib runtime/lib64/stub
  WHAT "Ascend's CANN, such as /usr/local/Ascend/ascend-toolkit/latest")
