/* Runs sitecustomize.py in a Python that has not: its PYTHONPATH was replaced, or it has -I, -E or -S.
   LD_PRELOAD puts this into every program, and it does nothing in those that are not Python. See hooks.py. */

typedef int (*AuditHook)(const char *event, void *arguments, void *data);
extern int PySys_AddAuditHook(AuditHook hook, void *data) __attribute__((weak));
extern int PyRun_SimpleStringFlags(const char *code, void *flags) __attribute__((weak));

static const char START[] =
    "exec('''import os, sys\n"
    "__file__ = os.environ.get('AUTOFIT_SITECUSTOMIZE')\n"
    "if __file__ and 'autofit.hooks.startup' not in sys.modules:\n"
    "    with open(__file__, 'rb') as file:\n"
    "        exec(compile(file.read(), __file__, 'exec'))\n"
    "''', {'__name__': 'preloaded'})";

/* Python raises one of the cpython.run_ events just before it runs a script, a module or -c. */
static int before_the_program(const char *event, void *arguments, void *data) {
  static int has_run;
  if (has_run) return 0;
  for (const char *wanted = "cpython.run_"; *wanted; wanted++, event++)
    if (*event != *wanted) return 0;
  has_run = 1;
  PyRun_SimpleStringFlags(START, 0);
  return 0;
}

__attribute__((constructor)) static void install(void) {
  if (PySys_AddAuditHook && PyRun_SimpleStringFlags) PySys_AddAuditHook(before_the_program, 0);
}
