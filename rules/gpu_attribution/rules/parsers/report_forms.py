"""Patterns that tell a report of a fault from a mention of one, by the text that comes before the signature's match.

`ReportForms` says what each finished pattern is for, and engine/extract/reports.py applies them. Every repeat is
bounded, because the patterns run on text from any job.
"""

from gpu_attribution.engine.model.definitions import ReportForms
from gpu_attribution.rules.parsers.formats import ERROR_LIKE
from gpu_attribution.rules.parsers.traceback_forms import TRACEBACK_FORMS

# Exceptions: "torch.OutOfMemoryError: ...".

_EXCEPTION_NAMES = (
    # RuntimeError, torch.distributed.DistBackendError.
    r"(?:\w{1,40}\.){0,10}(?:_?[A-Z]\w{0,60})?(?:Error|Exception)(?:_\w{1,40})?",
    # SystemExit, subprocess.TimeoutExpired.
    r"(?:\w{1,40}\.){0,10}[A-Z]\w{0,60}[a-z](?:Failure|Failed|Exit|Interrupt|Timeout|Expired|NotFound|Conflict)",
    # Any class of a module, and C++'s exceptions.
    r"(?:[a-z_]\w{0,40}\.){1,10}[A-Z]\w{1,60}",
    r"(?:\w{1,40}::){1,6}\w{0,60}(?:Error|error|exception)",
)
_EXCEPTION = (
    # pytest marks an exception's line with E, and Python 3.11 draws a border around a group of them.
    rf"(?:E {{2,}}|[| ]{{0,20}}\| )?(?!Error\b)(?:{'|'.join(_EXCEPTION_NAMES)})"
    r"(?: ?\([\w ]{1,60}\))?(?:: |:?$|\([\"'])"
    # An uncaught exception in C++, and a panic in Rust.
    r"|what\(\): |terminate called |called `\w{1,20}::unwrap\(\)` on an `Err` value: "
)
_FROM_A_SERVER = (
    r"(?:(?:requests|urllib3?|httpx|aiohttp|openai|tritonclient|huggingface_hub)\.[\w.]{1,100}"
    r"|[\w.]{0,100}(?:HTTP\w{0,20}Error|RpcError|APIError|InternalServerError|InferenceServerException)): "
)

# Messages that a library, a tool or the kernel words from start to end: "NCCL WARN ...", "NVRM: ...".

_JOB_OPENERS = (
    r"(?:NCCL|RCCL) WARN ",
    r"UC[XC] +(?:ERROR|FATAL|Fatal:|WARN|DIAG) ",
    r"(?:cuda: )?(?:CUDA|Cuda|HIP|NCCL|NVML|cuDNN|cuBLAS) "
    r"(?:[Ee]rror|failure|warning|initialization)(?::| in: | \d| ')",
    r"(?:\S{1,80}: Test |Test )?CUDA (?:error at|failure) \S{1,200}:\d",
    # The error check that most CUDA C programs copy.
    r"GPU ?[Aa]ssert: ",
    r"(?:Error: )?nvml(?: error)?: ",
    r"nccl[A-Z]\w{1,40}: ",
    r"Unexpected error from cuda|NCCL operation nccl",
    r"Unable to determine the device handle for ",
    r"(?:Process group |NCCL )?watchdog thread terminated with exception: ",
    r"(?:srun|salloc|sbatch|slurmstepd): (?:error|fatal): ",
    r"nvidia-container-cli(?:\.real)?: \w{1,40} error: ",
    r"(?:docker: )?Error response from daemon: |OCI runtime \w{1,20} failed: ",
    r"Error: failed to (?:create|start) container",
    # A pod's status and its events, as kubectl prints them.
    r"Message: +(?:Pod |failed to |The node )|Pod Allocate failed ",
    r"Warning +[A-Z]\w{1,60} +(?:\d|<unknown>)",
    # XLA's and gRPC's status codes.
    r"(?:INTERNAL|UNKNOWN|UNAVAILABLE|ABORTED|RESOURCE_EXHAUSTED|FAILED_PRECONDITION|DEADLINE_EXCEEDED): ",
    r"\(?(?:CUDA_ERROR|NVML_ERROR)_\w{1,60}\)?: ",
    r"=>> PBS: ",
    # A shell reports a process that died of a signal.
    r"\S{1,300}: line \d{1,9}: +\d{1,9} (?=Segmentation|Aborted|Killed|Bus error|Illegal|Floating)",
)
_KERNEL_OPENERS = (
    r"NVRM: |nvidia-(?:nvswitch\d*|uvm|modeset|nvlink): |mlx\d_core |pcieport |L(?:ustre|Net)(?:Error)?: |EDAC \w",
    # A driver and its device's PCI address.
    r"\w{1,20} [\da-f]{4}:[\da-f]{2}:[\da-f]{2}\.\d",
    r"(?:mce: |\{\d{1,9}\})?\[Hardware Error\]: |(?:NMI )?watchdog: (?:BUG|Watchdog)",
    r"INFO: task \S{1,40}:\d{1,9} (?=blocked)|(?:rcu: )?INFO: rcu_|Memory cgroup out of memory: ",
    r"(?:lib)?ceph: |infiniband \w{1,20}: |modprobe: (?:ERROR|FATAL): ",
)

# Failed calls: "cudaMalloc failed: ...", "Unable to open the device: ...".

# The words that programs use to say that a call failed. With any other word, the sentence is about something else.
_FAILURE = r"(?i:error|fail|failed|failure|fatal|exception|unable|cannot|returned|returns)"
_OTHER_WORDS = (
    r"(?i:cuda|nccl|nvml|hip|gpus?|nvidia|driver|runtime|api|devices?|rank|kernel|stream|context|memory|library|call"
    r"|code|status|result|value|file|line|unhandled|unexpected|caught|internal|initiali[sz]e|initiali[sz]ation|init"
    r"|get|set|create|launch|allocate|query|synchronize|sync|count|non-zero|check|test|ret|rc|execution|reported"
    r"|to|in|at|on|of|for|from|with|while|the|a)"
)
_GPU_CALL = r"(?:cu|cuda|nccl|nvml|hip|cublas|cudnn)[A-Z]\w{1,60}(?:\([^()]{0,120}\))?|(?:CUDA|NVML)_ERROR_\w{1,60}"
# A name, a number or a path, as opposed to an English word.
_TOKEN = r"(?=[^\s]{0,200}?(?:[\d_/]|::|\(\)|[a-z][A-Z]))[^\s=]{1,200}?"
# The spaces and punctuation between two words.
_GAP = r"[\s:,.;()\[\]'\"=>-]{1,12}+"
# One of the words above, or one token.
_WORD = rf"(?>(?:{_FAILURE}|{_OTHER_WORDS}|{_GPU_CALL}){_GAP}|{_TOKEN}[:,]?\s{{1,8}}+)"
# After a preposition or an article, the match is part of a sentence: "will abort on ECC error".
_NO_PREPOSITION = r"(?<!\b(?:on|in|to|of|at) )(?<!\b(?:for|[Tt]he) )(?<!\bfrom )(?<!\ba )"
# A banner or an arrow at the start of the message: "*** ", "-> ".
_DECORATION = r"(?:[*=!#+-]{3,80}\s{0,8}|-> |[\[(](?=$))?"
# A reason follows a colon, a bracket or a quotation mark. Without one, the match is part of a sentence.
_THEN_A_REASON = r"(?:: {1,8}|\) {1,8}|[(\['\"]|\b(?:error|with) )"
_GPU_SOFTWARE = r"\w{0,40}(?i:cuda|nvml|nccl|gpu)\w{0,40}"
# "stream.cc:88] ", "main.cu(12): ".
_C_SOURCE = r"\S{1,200}\.(?:cc|cpp|cu|cuh|c|h|hpp)(?::\d{1,6}[:\]]|\(\d{1,6}\) ?:| \(line \d{1,6}\):) {1,8}"
_FAILED_CALLS = (
    # Only the words above, with a word for failure in the first clause. A level such as ERROR is not such a word.
    rf"(?=(?:(?!: ).){{0,200}}?(?<![\w./-])(?!(?:ERROR|FATAL) [a-z])(?:{_FAILURE}|{_GPU_CALL})(?![\w/-]|\.\w))"
    rf"(?:{_WORD}){{1,40}}{_NO_PREPOSITION}['\"(]?",
    # The style of perror and of assertions: what could not be done, in any words, and then the reason.
    rf"(?:{_GPU_SOFTWARE}:? )?(?:(?i:failed|unable|impossible) (?:call )?to "
    r"|(?i:cannot|could not|couldn.t) |Error (?!during)[a-z]{2,20}ing |Check failed: |FAIL )"
    rf".{{0,600}}{_THEN_A_REASON}",
    r"failed call to ",
    # A handler that names its work and passes CUDA's error on: "Training failed at step 5: CUDA error: ".
    r"(?i:[a-z]{2,20}(?:ing|ion|ence)|step|worker|forward|backward)(?: pass| step)? (?:failed|crashed)"
    r"(?: (?:at|on|in) [a-z]{1,20} \d{1,12}){0,2}(?:: | with (?:error: )?)(?:[\w.]{1,80}Error: )?CUDA error: ",
    # A C or C++ library that gives its source file and line, and reports a failure of GPU software there.
    rf"(?:[EF](?:\d{{4,8}} [\d:.]{{8,20}} +\d{{1,9}})? )?{_C_SOURCE}"
    rf"(?=.{{0,600}}?\b{_FAILURE}\b)(?=.{{0,600}}?\b{_GPU_SOFTWARE})"
    rf"(?![A-Za-z]{{1,20}}(?: [\w-]{{1,20}}){{1,12}} [\w.]{{1,100}}Error: ).{{0,600}}{_THEN_A_REASON}",
)
_NAMES_ONLY = (
    rf"{_DECORATION}(?:(?:{_WORD}|[^\w\s'\"=+#]{{1,8}}\s{{1,8}}+){{1,40}}{_NO_PREPOSITION}"
    r"|[Ee]rror (?:while|in|from) .{0,280}: |The |Out )"
)

# Sentences about a failure: "Training failed", but not "retry after an error".

# Not counting names and numbers, the word for failure must come by the third word.
_ABOUT_A_FAILURE = (
    r"(?:(?![A-Za-z]{1,20}[:,]? )\S{1,200}+ {1,40}+){0,12}?"
    r"(?:(?!(?i:after|on|if|when|for|of|to|was|had)\b)[A-Za-z]{1,20}[:,]? {1,8}+"
    r"(?:(?![A-Za-z]{1,20}\b)\S{1,200}+ ){0,4}+){0,2}?"
    rf"(?:{_FAILURE}|(?i:could not|abort(?:ed|ing)|detected|assert\w{{0,3}}))\b"
    # Behind a prefix that is not known, the word may come anywhere.
    rf"|(?![A-Za-z]{{1,20}}[:,]? ).{{0,600}}(?:\b{_FAILURE}\b|: $)"
    r"|(?:(?!: ).){0,200}\b(?:an|got) error\b"
)

# Quotations, code and data.

_BEFORE_OWN_QUOTE = (
    # "failed with '", "error code 2: '".
    r"(?<![\w'\"])(?i:error|failure|failed|returned|exception)(?: with| code)?(?::? -?\d{1,6})?"
    r"(?: \S{1,200}:\d{1,6})?:? ",
    # An exception's repr.
    r"(?:Error|Exception)(?:\(|: \()(?:[A-Z_\d]{1,60}, )?",
    # gRPC's details, Go's wrapped errors, and a field of an indented JSON record.
    r"\b(?:details|debug_error_string|grpc_message|stderr|error message) ?[=:] ?|\b(?:err|error)=|caused \\{0,8}",
    r"\"(?:exception|exc_info|traceback|stack_trace)\": ?",
    # XLA quotes NCCL's last warning.
    r"\(may be unrelated\) ",
    r"\A\"(?:message|msg|error|exception|reason)\": ",
)
_CODE_OR_DATA = (
    # A shell's trace, a comment, a prompt, a line of a script or of a compiler's excerpt.
    r"^(?:\+{1,3} (?:[^+]|$)|[#$] [A-Za-z]|(?:echo|export|declare|case) |\d{1,9} \| )",
    # The value of a variable, and the name of a test.
    r"^[A-Z][A-Z_\d]{2,80}=(?!\d{1,9} )|\.py::|[A-Za-z_\]]=$(?<!err=)(?<!error=)(?<!code=)(?<!status=)",
)

# Messages that begin in the middle of a line.

# A prefix that no part in prefixes.py knows. Each of its words holds a digit.
_UNKNOWN_PREFIX = (
    r"(?:(?=\S{0,200}?\d)(?![\d.)]{1,4} |\S{1,200}(?:\.(?:out|err|log|txt)\b|\.py::|=\D))[^\s'\"]{1,200}+ {1,20}+){1,8}"
)
_BEFORE_NEW_MESSAGE = (
    # A progress bar, and a newline as JSON and rsyslog escape it.
    r"(?:it/s|s/it|B/s)(?:, [^\]]{0,200})?\] {0,80}|\\n|#012",
    rf"\A{_UNKNOWN_PREFIX}(?=NCCL WARN |UC[XC] |CUDA error: |[\w.]{{1,100}}Error: )",
    r", stderr: (?=nvidia-container-cli)",
    # Another rank's unfinished line. A sentence that quotes a line ends in a space, a colon or a quotation mark.
    r"(?:[\w\]).%^|]|[\]|] )(?=\[rank\d{1,7}\]:|\[[EWF]\d{0,4} \S|(?:srun|slurmstepd[\w.-]{0,80}): error: )",
    r"(?:[\d\])%^|]|Error)(?=(?:Runtime|Value|Key|Type|Index|Assertion|OS)Error: )",
)

# The lines around an exception.

_PART_OF_A_FAILURE = (
    rf"(?i:{ERROR_LIKE}|signal|stack|trace|cuda_|nccl|nvidia|nvrm)",
    # A native frame, and a blank line or a separator.
    r"0x[\da-f]{4}|\.so\b|frame #|\A\W*+\Z",
)

REPORT_FORMS = ReportForms(
    exception=_EXCEPTION,
    from_a_server=_FROM_A_SERVER,
    job_opener="|".join(_JOB_OPENERS),
    kernel_opener="|".join(_KERNEL_OPENERS),
    failed_call=rf"{_DECORATION}(?:{'|'.join(_FAILED_CALLS)})?",
    names_only=_NAMES_ONLY,
    about_a_failure=_ABOUT_A_FAILURE,
    before_own_quote=f"(?:{'|'.join(_BEFORE_OWN_QUOTE)})$",
    code_or_data="|".join(_CODE_OR_DATA),
    before_new_message="|".join(_BEFORE_NEW_MESSAGE),
    part_of_a_failure="|".join(_PART_OF_A_FAILURE),
    tracebacks=TRACEBACK_FORMS,
)
