"""Granite 3's mixtures of experts."""

from typing import ClassVar

from quantkit.models.families.granite import Granite
from quantkit.models.families.mixture import Mixture


class GraniteMoe(Mixture, Granite, model_type="granitemoe"):
    router_module = "block_sparse_moe.router.layer"
    experts_module = "block_sparse_moe.experts"
    stacked = "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"
    stacks_required = True
    renames: ClassVar = {
        "moe.input_linear.weight": "moe.experts.gate_up_proj",
        "moe.output_linear.weight": "moe.experts.down_proj",
        ".router.layer": ".router",
    }
