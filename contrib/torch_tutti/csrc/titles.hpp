// How errors and dumps name a group.
#pragma once

#include <string>
#include <vector>

namespace torch_tutti
{

// For errors: `the default process group`, or `process group "shards" of ranks 0-2`. `description`
// is PyTorch's group_desc, and `ranks` are the job's, which Tutti's messages use.
std::string title_of(const std::string &name, const std::string &description,
                     const std::vector<int> &ranks);
// For Tutti's own messages and dumps: that description, or the ranks if the user gave none.
std::string description_of(const std::string &description, const std::vector<int> &ranks);
// Cut as Tutti cuts a label, since tutti_team_set refuses a longer text.
std::string abridged(const std::string &text);

} // namespace torch_tutti
