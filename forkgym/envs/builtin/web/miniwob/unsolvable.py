"""The tasks that the text view and its actions cannot solve, or solve without the work."""

_NEEDS = {
    "dragging": """daily-calendar drag-box drag-circle drag-cube drag-items drag-items-grid
        drag-shapes drag-shapes-2 drag-single-shape drag-sort-numbers draw-circle draw-line
        form-sequence highlight-text highlight-text-2 resize-textarea text-editor use-slider
        use-slider-2""",
    "hovering": "chase-circle click-menu hot-cold hover-shape",
    "a place to click": "bisect-angle circle-center find-midpoint grid-coordinate right-angle",
    "sight": "count-sides number-checkboxes",
    "quick reactions": "moving-items simon-says stock-market",
    # The first accepts a bare Submit, and the view lists the second's boxes in the answer's order.
    "a stricter page": "generate-number ascending-numbers",
}
UNSOLVABLE = {kind: need for need, kinds in _NEEDS.items() for kind in kinds.split()}
"""For each such task, what it needs that the agent lacks."""
