// Where a case's tokens go. Those that no row sees go nowhere.
#pragma once

#include "support/case.h"

namespace thrud_test {

struct Placement {
  explicit Placement(const Case& call);

  struct Token {
    int request = -1;  // Its id. -1: a row that holds NaN.
    int position = 0;
  };

  int num_pages = 0;
  int max_pages = 1;
  std::vector<int32_t> page_table;
  std::vector<Token> earlier;  // Stored before the call.
  std::vector<int64_t> earlier_slots;
  std::vector<Token> step;  // One for each row of q, as are the next two.
  std::vector<Token> queries;
  std::vector<int64_t> step_slots;
};

}  // namespace thrud_test
