/* A stand-in for libnccl that sends the computer's memory over loopback sockets, from rank 0.
 *
 * It is stricter than NCCL in that members which disagree about a call get an error. It is like
 * NCCL in that a member whose peer has died waits until it is aborted. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5, MOST_RANKS = 16 };
enum { ALL_REDUCE, BROADCAST };
static const size_t BYTES_OF_TYPE[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

typedef struct { char bytes[128]; } UniqueId;
typedef struct { int listener; struct sockaddr_in address; } Root;
typedef struct { int rank, size, peers[MOST_RANKS]; volatile int is_aborted; } Group;
typedef struct { size_t collective, count, type, number; } Call;

static int put(int peer, const void *data, size_t size) {
    return send(peer, data, size, MSG_NOSIGNAL) == (ssize_t)size;
}

static int get(int peer, void *data, size_t size) {
    return !size || recv(peer, data, size, MSG_WAITALL) == (ssize_t)size;
}

static int wait_for_abort(Group *group) {
    while (!group->is_aborted) usleep(10000);
    return SYSTEM_ERROR;
}

int ncclGetUniqueId(UniqueId *id) {
    Root root = {socket(AF_INET, SOCK_STREAM, 0), {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}};
    socklen_t length = sizeof root.address;
    struct sockaddr *address = (struct sockaddr *)&root.address;
    if (bind(root.listener, address, length) || listen(root.listener, MOST_RANKS)) return SYSTEM_ERROR;
    getsockname(root.listener, address, &length);
    memcpy(id->bytes + sizeof *id - sizeof root, &root, sizeof root); /* after many zero bytes */
    return SUCCESS;
}

int ncclCommInitRank(Group **made, int size, UniqueId id, int rank) {
    Root root;
    memcpy(&root, id.bytes + sizeof id - sizeof root, sizeof root);
    Group *group = *made = calloc(1, sizeof *group);
    group->rank = rank;
    group->size = size;
    if (rank) {
        int claim[] = {rank, size}, peer = group->peers[0] = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(peer, (struct sockaddr *)&root.address, sizeof root.address)) return SYSTEM_ERROR;
        return put(peer, claim, sizeof claim) ? SUCCESS : SYSTEM_ERROR;
    }
    for (int joined = 1; joined < size; joined++) {
        int claim[2], peer = accept(root.listener, NULL, NULL);
        if (!get(peer, claim, sizeof claim)) return SYSTEM_ERROR;
        if (claim[1] != size || claim[0] >= size || group->peers[claim[0]]) return INVALID_USAGE;
        group->peers[claim[0]] = peer;
    }
    close(root.listener);
    return SUCCESS;
}

/* All members name their call to rank 0, which then sends them its data. */
static int collective(Group *group, Call own, const void *source, void *target) {
    size_t size = own.count * BYTES_OF_TYPE[own.type];
    if (group->rank) {
        int is_done = put(group->peers[0], &own, sizeof own) && get(group->peers[0], target, size);
        return is_done ? SUCCESS : wait_for_abort(group);
    }
    for (int rank = 1; rank < group->size; rank++) {
        Call theirs;
        if (!get(group->peers[rank], &theirs, sizeof theirs)) return wait_for_abort(group);
        if (memcmp(&own, &theirs, sizeof own)) return INVALID_USAGE;
    }
    for (int rank = 1; rank < group->size; rank++)
        if (!put(group->peers[rank], source, size)) return wait_for_abort(group);
    return SUCCESS;
}

int ncclBroadcast(void *from, void *to, size_t count, int type, int root, Group *group, void *stream) {
    return root ? INVALID_USAGE : collective(group, (Call){BROADCAST, count, type, root}, from, to);
}

/* It is used only to add up zeros. */
int ncclAllReduce(void *from, void *to, size_t count, int type, int op, Group *group, void *stream) {
    return collective(group, (Call){ALL_REDUCE, count, type, op}, from, to);
}

int ncclCommAbort(Group *group) {
    group->is_aborted = 1;
    for (int rank = 0; rank < group->size; rank++)
        if (group->peers[rank]) shutdown(group->peers[rank], SHUT_RDWR);
    return SUCCESS;
}

int ncclGetVersion(int *version) { *version = 22907; return SUCCESS; }

const char *ncclGetErrorString(int status) {
    return status == INVALID_USAGE ? "invalid usage" : "unhandled system error";
}

/* vLLM looks these up when it loads the library. */
#define UNUSED(name) int name() { return INVALID_USAGE; }
UNUSED(ncclAllGather) UNUSED(ncclCommDestroy) UNUSED(ncclCommResume) UNUSED(ncclCommSuspend)
UNUSED(ncclCommWindowDeregister) UNUSED(ncclCommWindowRegister) UNUSED(ncclGroupEnd)
UNUSED(ncclGroupStart) UNUSED(ncclRecv) UNUSED(ncclReduce) UNUSED(ncclReduceScatter) UNUSED(ncclSend)
