"""What the page `tree` shows: a tree's outline, and its turns made readable."""
