// A *plan* is what a kernel works out from the pattern of a matrix alone. In training the weights
// change on every call, and the pattern seldom does.
//
// A plan lives as long as somebody holds it, and meanwhile anybody finds it. It is found by a copy
// of the whole pattern, never by an address or a hash, so it cannot go stale.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/matrix.h"
#include "base/workspace.h"

namespace compressproj {

// `make` gets two workspaces: one whose memory lives as long as the plan, and one for its work.
using MakePlan = std::function<std::shared_ptr<const void>(Workspace& lasting, Workspace& passing)>;

// Returns the plan for a sparse or a masked matrix, and hands it to the workspace's arena too.
// `purpose` holds all else that the plan depends on, and says what type it has.
std::shared_ptr<const void> FindPlan(Workspace& workspace, const Matrix& matrix,
                                     std::vector<Size> purpose, const MakePlan& make);

}  // namespace compressproj
