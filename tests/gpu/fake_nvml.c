/* A libnvidia-ml.so.1 that answers from the file $FAKE_NVML/state, whose lines are "CARD KEY VALUES".
   A query that has no line is unsupported; one that is not defined here is missing, as in an old driver. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <unistd.h>

enum { OK = 0, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NOT_LOADED = 9, TIMEOUT = 10, LOST = 15 };
typedef unsigned long long u64;
typedef long Card; /* index + 1; a MIG instance adds 100 for each slot + 1 */
#define HOST 0

static FILE *open_file(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), name);
    return fopen(path, mode);
}

static void note(const char *what) {
    FILE *log = open_file("calls", "a");
    if (log) fprintf(log, "%s\n", what), fclose(log);
}

static const char *find(Card card, const char *key, unsigned nth) {
    static char line[256];
    char start[64];
    size_t length = snprintf(start, sizeof start, "%ld %s ", card, key);
    FILE *state = open_file("state", "r");
    const char *found = NULL;
    while (state && !found && fgets(line, sizeof line, state))
        if (!strncmp(line, start, length) && !nth--) line[strcspn(line, "\n")] = 0, found = line + length;
    if (state) fclose(state);
    return found;
}

static unsigned count(Card card, const char *key) {
    unsigned lines = 0;
    while (find(card, key, lines)) lines++;
    return lines;
}

#define SCAN(card, key, ...) \
    const char *text = find(card, key, 0); \
    return text ? (sscanf(text, __VA_ARGS__), OK) : UNSUPPORTED

static void block_while(const char *key) {
    while (find(HOST, key, 0)) usleep(10000);
}

/* As in state D, SIGKILL does not end this process: a tracer holds it at its exit, with its files open. */
static void outlive_sigkill(void) {
    pid_t caller = getpid();
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    if (fork() == 0) {
        note(ptrace(PTRACE_SEIZE, caller, 0, PTRACE_O_TRACEEXIT) ? "untraced" : "traced");
        block_while("unkillable");
        _exit(0);
    }
    block_while("unkillable");
}

int nvmlInitWithFlags(void) { return note("init"), find(HOST, "unloaded", 0) ? NOT_LOADED : OK; }
int nvmlDeviceGetCount_v2(unsigned *cards) { SCAN(HOST, "cards", "%u", cards); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card *card) { return find(*card = index + 1, "lost", 0) ? LOST : OK; }
int nvmlDeviceGetIndex(Card card, unsigned *index) { return *index = card - 1, OK; }
int nvmlDeviceGetUUID(Card card, char *uuid) { SCAN(card, "uuid", "%s", uuid); }
int nvmlDeviceGetName(Card card, char *name) { SCAN(card, "name", "%[^\n]", name); }
int nvmlDeviceGetMinorNumber(Card card, unsigned *minor) { SCAN(card, "minor", "%u", minor); }
int nvmlDeviceGetPowerUsage(Card card, unsigned *power) { SCAN(card, "power", "%u", power); }
int nvmlDeviceGetEnforcedPowerLimit(Card card, unsigned *limit) { SCAN(card, "limit", "%u", limit); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Card card, u64 *bits) { SCAN(card, "throttle", "%llu", bits); }
int nvmlDeviceGetTotalEccErrors(Card card, int kind, int counter, u64 *errors) { SCAN(card, "ecc", "%llu", errors); }
int nvmlDeviceGetMemoryInfo(Card card, u64 *memory) { SCAN(card, "memory", "%llu %llu", memory, memory + 2); }
int nvmlDeviceGetMemoryInfo_v2(Card card, u64 *memory) { SCAN(card, "allocated", "%llu", memory + 4); }
int nvmlDeviceGetMaxMigDeviceCount(Card card, unsigned *slots) { SCAN(card, "slots", "%u", slots); }

int nvmlDeviceGetMigDeviceHandleByIndex(Card card, unsigned slot, Card *instance) {
    return find(*instance = card + 100 * (slot + 1), "uuid", 0) ? OK : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(Card card, unsigned *rates) {
    note("rates");
    if (find(HOST, "crash", 0)) _exit(1);
    if (find(HOST, "unkillable", 0)) outlive_sigkill();
    block_while("hang");
    SCAN(card, "rates", "%u %u", rates, rates + 1);
}

typedef struct { unsigned pid; u64 memory; unsigned instances[2]; } Process;

static int list(Card card, const char *key, unsigned *size, Process *out) {
    if (!out) return (*size = count(card, key)) ? TOO_SMALL : OK;
    const char *text;
    unsigned room = *size;
    for (*size = 0; *size < room && (text = find(card, key, *size)); ++*size)
        sscanf(text, "%u %llu", &out[*size].pid, &out[*size].memory);
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Card card, unsigned *size, Process *out) { return list(card, "process", size, out); }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(Card card, unsigned *size, Process *out) { return list(card, "client", size, out); }

typedef struct { unsigned pid; u64 time; unsigned sm, memory, codecs[2]; } Share;

int nvmlDeviceGetProcessUtilization(Card card, Share *out, unsigned *size) {
    if (!out) return (*size = count(card, "share")) ? TOO_SMALL : NOT_FOUND;
    const char *text;
    for (unsigned i = 0; i < *size && (text = find(card, "share", i)); i++)
        sscanf(text, "%u %u %u", &out[i].pid, &out[i].sm, &out[i].memory);
    return OK;
}

static unsigned registered[16], delivered[16];

int nvmlEventSetCreate(long *set) { return *set = 1, OK; }
int nvmlDeviceRegisterEvents(Card card, u64 kinds) { return registered[card] = kinds & 8, OK; }

int nvmlEventSetWait_v2(long set, u64 *event) {
    const char *text;
    for (Card card = 1; card < 16; card++)
        if (registered[card] && (text = find(card, "xid", delivered[card])))
            return delivered[card]++, event[0] = card, event[1] = 8, event[2] = atoi(text), OK;
    return TIMEOUT;
}

typedef struct { unsigned id, status; double value; char *names[3]; } Metric;
typedef struct { unsigned version, size; Card *before, *after; Metric metrics[]; } Metrics;

int nvmlGpmSampleAlloc(Card **sample) { return note("allocate"), *sample = malloc(sizeof(Card)), OK; }
int nvmlGpmSampleFree(Card *sample) { return note("free"), free(sample), OK; }
int nvmlGpmSampleGet(Card card, Card *sample) { return find(*sample = card, "counter2", 0) ? OK : UNSUPPORTED; }

int nvmlGpmMetricsGet(Metrics *query) {
    for (Metric *metric = query->metrics; metric < query->metrics + query->size; metric++) {
        char key[32];
        snprintf(key, sizeof key, "counter%u", metric->id);
        const char *text = find(*query->after, key, 0);
        metric->status = text ? OK : UNSUPPORTED;
        metric->value = text ? atof(text) : 0;
    }
    return OK;
}
