"""What the commands that load a model do: each file puts the parts together for one of them."""

import logging
import os
import warnings

from l2t import ranks

# Libraries read these as they are imported. A user's own values win.
_DEFAULTS = {
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # Transformers would ask a web service to convert a pickled model
    "DS_ACCELERATOR": ranks.device().type,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}
for _name, _value in _DEFAULTS.items():
    os.environ.setdefault(_name, _value)
logging.getLogger("DeepSpeed").disabled = True
warnings.filterwarnings("ignore", module=r"(deepspeed|peft|torch|transformers)\b")
