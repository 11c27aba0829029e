// Opens one of a slice's files to one more user, by a POSIX access list. No C++ runtime is needed.
#pragma once

#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>

namespace gpuslice::ledger {

// For a file that is closed to all but its owner, and to those who have been admitted before.
// `rights` are of ACL_READ, ACL_WRITE and ACL_EXECUTE. Sets errno if it fails.
inline bool admit(const char* path, std::uint32_t uid, std::uint16_t rights) {
  constexpr const char* kAttribute = "system.posix_acl_access";
  constexpr auto kNoId = static_cast<std::uint32_t>(ACL_UNDEFINED_ID);
  using Item = posix_acl_xattr_entry;
  struct {
    posix_acl_xattr_header header{POSIX_ACL_XATTR_VERSION};
    std::array<Item, 64> items{};
  } list;

  // The kernel wants the owner first, then other users, and then the group, the mask and the rest.
  long count = 4;
  const long size = syscall(SYS_lgetxattr, path, kAttribute, &list, sizeof list - sizeof(Item));
  if (size > 0) {
    count = (size - long{sizeof list.header}) / long{sizeof(Item)};
  } else if (errno == ENODATA) {
    list.items = {{{ACL_USER_OBJ, static_cast<std::uint16_t>(ACL_READ | ACL_WRITE | rights), kNoId},
                   {ACL_GROUP_OBJ, 0, kNoId},
                   {ACL_MASK, rights, kNoId},
                   {ACL_OTHER, 0, kNoId}}};
  } else {
    return false;
  }
  Item* const end = list.items.begin() + count;
  Item* const place = std::find_if(list.items.begin() + 1, end, [&](const Item& item) {
    return item.e_tag != ACL_USER || item.e_id >= uid;
  });
  if (place->e_tag == ACL_USER && place->e_id == uid) return true;
  std::copy_backward(place, end, end + 1);
  *place = {ACL_USER, rights, uid};
  return syscall(SYS_lsetxattr, path, kAttribute, &list,
                 sizeof list.header + (count + 1) * sizeof(Item), 0) == 0;
}

}  // namespace gpuslice::ledger
