// This program drives the real libibverbs and libmlx5 for a Go test.
//
// It reads commands from standard input, and answers each with a line that
// starts with "=". The library's calls on its device come out as other lines,
// which the test answers with an errno from its model adapter. The heap and the
// stack lie in a file that the test has mapped too, so the model can follow any
// pointer that the library hands it.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { ARENA_FD = 3, ARENA_SIZE = 64 << 20, STACK_SIZE = 1 << 20, MAX = 1024 };

#define MUST(ok)                                                        \
	do {                                                            \
		if (!(ok)) {                                            \
			fprintf(stderr, "%s: %m\n", #ok);               \
			exit(1);                                        \
		}                                                       \
	} while (0)

// The heap never reuses memory, so all of it starts as zeros.

static char *arena;
static size_t arena_used;

static void *take(size_t alignment, size_t size)
{
	if (!arena)
		arena = (char *)syscall(SYS_mmap, NULL, ARENA_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, ARENA_FD, 0);
	size_t at = (arena_used + sizeof(size_t) + alignment - 1) & -alignment;
	if (arena == MAP_FAILED || at + size > ARENA_SIZE)
		abort();
	arena_used = at + size;
	((size_t *)(arena + at))[-1] = size;
	return arena + at;
}

void *malloc(size_t size) { return take(16, size); }
void *calloc(size_t count, size_t size) { return take(16, count * size); }
void free(void *p) {}

int posix_memalign(void **p, size_t alignment, size_t size)
{
	*p = take(alignment, size);
	return 0;
}

void *realloc(void *old, size_t size)
{
	size_t kept = old ? ((size_t *)old)[-1] : 0;
	void *p = take(16, size);
	return kept ? memcpy(p, old, kept < size ? kept : size) : p;
}

// The device is /dev/null, which the test's sysfs tree names by number.

static int device = -1;

static long number(void)
{
	long n;
	if (scanf("%ld", &n) != 1)
		exit(0);
	return n;
}

static int ask(const char *call, const void *pointer, long argument)
{
	printf("%s %ld %ld\n", call, (long)pointer, argument);
	fflush(stdout);
	return (errno = number()) ? -1 : 0;
}

static const char *redirect(const char *path) { return strncmp(path, "/dev/infiniband/", 16) ? path : "/dev/null"; }

int open(const char *path, int flags, ...)
{
	int fd = syscall(SYS_openat, AT_FDCWD, redirect(path), flags, 0600);
	if (redirect(path) != path)
		device = fd;
	return fd;
}

int stat(const char *path, struct stat *result) { return fstatat(AT_FDCWD, redirect(path), result, 0); }

// Without netlink the library looks for devices in sysfs.
int socket(int domain, int type, int protocol)
{
	errno = EAFNOSUPPORT;
	return -1;
}

int ioctl(int fd, unsigned long request, void *call)
{
	return fd == device ? ask("ioctl", call, 0) : syscall(SYS_ioctl, fd, request, call);
}

ssize_t write(int fd, const void *command, size_t size)
{
	if (fd != device)
		return syscall(SYS_write, fd, command, size);
	return ask("write", command, size) ? -1 : (ssize_t)size;
}

void *mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset)
{
	if (fd < 0 || fd != device)
		return (void *)syscall(SYS_mmap, at, size, protection, flags, fd, offset);
	void *page = take(size, size);
	return ask("mmap", page, offset) ? MAP_FAILED : page;
}

// The commands.

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static char *data;
static long data_iova;
static struct ibv_qp *qps[MAX];
static struct ibv_mw *windows[MAX];
static int qp_count, window_count;

static void start(void)
{
	long size = number(), entries = number(), vector = number();
	data_iova = number();
	struct ibv_device **list = ibv_get_device_list(NULL);
	MUST(list && list[0] && mlx5dv_is_supported(list[0]));
	MUST(context = ibv_open_device(list[0]));
	MUST(pd = ibv_alloc_pd(context));
	data = take(getpagesize(), size);
	MUST(mr = ibv_reg_mr_iova(pd, data, size, data_iova, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND));
	MUST(cq = ibv_create_cq(context, entries, NULL, ibv_create_comp_channel(context), vector));
	printf("= %ld %u", (long)data, mr->lkey);
}

static void create_qp(void)
{
	struct ibv_qp_init_attr a = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {.max_send_sge = 1, .max_recv_sge = 1}};
	a.cap.max_send_wr = number();
	a.cap.max_recv_wr = number();
	a.cap.max_inline_data = number();
	MUST(qp_count < MAX && (qps[qp_count] = ibv_create_qp(pd, &a)));
	printf("= %u", qps[qp_count++]->qp_num);
}

static void modify_qp(void)
{
	struct ibv_qp *qp = qps[number()];
	struct ibv_qp_attr a = {.port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_4096, .ah_attr.port_num = 1};
	a.qp_state = number();
	int mask = number();
	a.dest_qp_num = number();
	a.ah_attr.dlid = number();
	MUST(!(errno = ibv_modify_qp(qp, &a, mask)));
	printf("=");
}

static struct ibv_sge buffer(int by_pointer)
{
	struct ibv_sge s = {.addr = (by_pointer ? (long)data : data_iova) + number()};
	s.length = number();
	s.lkey = number();
	return s;
}

static void post_send(void)
{
	static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_BIND_MW, IBV_WR_LOCAL_INV};
	struct ibv_qp *qp = qps[number()];
	int count = number();
	struct ibv_send_wr batch[count], *bad;
	struct ibv_sge buffers[count];
	struct ibv_mw before[count]; // a bind names the window by the key that it has until then
	for (int i = 0; i < count; i++) {
		struct ibv_send_wr *wr = &batch[i];
		*wr = (struct ibv_send_wr){.wr_id = number(), .next = i + 1 < count ? wr + 1 : NULL};
		wr->opcode = opcodes[number()];
		wr->send_flags = number() ? IBV_SEND_SIGNALED : 0;
		wr->send_flags |= number() ? IBV_SEND_INLINE : 0;
		struct ibv_sge s = buffers[i] = buffer(wr->send_flags & IBV_SEND_INLINE);
		wr->wr.rdma.remote_addr = number();
		wr->wr.rdma.rkey = number();
		struct ibv_mw *window = windows[number()];
		if (wr->opcode == IBV_WR_BIND_MW) {
			before[i] = *window;
			wr->bind_mw.mw = &before[i];
			wr->bind_mw.rkey = window->rkey = ibv_inc_rkey(window->rkey);
			wr->bind_mw.bind_info = (struct ibv_mw_bind_info){mr, s.addr, s.length, IBV_ACCESS_REMOTE_WRITE};
		} else if (wr->opcode == IBV_WR_LOCAL_INV) {
			wr->invalidate_rkey = window->rkey;
		} else {
			wr->sg_list = &buffers[i];
			wr->num_sge = 1;
		}
	}
	MUST(!(errno = ibv_post_send(qp, batch, &bad)));
	printf("=");
}

static void post_recv(void)
{
	struct ibv_qp *qp = qps[number()];
	int count = number();
	struct ibv_recv_wr batch[count], *bad;
	struct ibv_sge buffers[count];
	for (int i = 0; i < count; i++) {
		batch[i] = (struct ibv_recv_wr){number(), i + 1 < count ? &batch[i + 1] : NULL, &buffers[i], 1};
		buffers[i] = buffer(0);
	}
	MUST(!(errno = ibv_post_recv(qp, batch, &bad)));
	printf("=");
}

static void poll_cq(void)
{
	int count = number();
	struct ibv_wc done[count];
	memset(done, 0, sizeof done);
	MUST((count = ibv_poll_cq(cq, count, done)) >= 0);
	printf("=");
	for (struct ibv_wc *c = done; c < done + count; c++)
		printf(" %lu %u %u %d %u", c->wr_id, c->qp_num, c->byte_len, c->status, c->vendor_err);
}

// bench is the twin of the test's postAndPoll. It prints the nanoseconds that it took.
static void bench(void)
{
	long rounds = number();
	int count = number(), size = number(), inlined = number(), blocks = number();
	struct ibv_qp *qp = qps[0];
	struct mlx5dv_cq ring;
	MUST(!mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {cq, &ring}}, MLX5DV_OBJ_CQ));
	struct ibv_sge payload = {inlined ? (long)data : data_iova, size, mr->lkey}, sink = {data_iova, 4096, mr->lkey};
	struct ibv_send_wr sends[count], *bad_send;
	struct ibv_recv_wr recvs[count], *bad_recv;
	struct ibv_wc done[count + 1];
	for (int i = 0; i < count; i++) {
		int last = i + 1 == count;
		sends[i] = (struct ibv_send_wr){i, last ? NULL : &sends[i + 1], &payload, 1, IBV_WR_SEND,
						(last ? IBV_SEND_SIGNALED : 0) | (inlined ? IBV_SEND_INLINE : 0)};
		recvs[i] = (struct ibv_recv_wr){i, last ? NULL : &recvs[i + 1], &sink, 1};
	}
	uint32_t produced = 0, posted = 0;
	struct timespec from, to;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &from);
	while (rounds--) {
		MUST(!ibv_post_recv(qp, recvs, &bad_recv) && !ibv_post_send(qp, sends, &bad_send));
		posted += count * blocks;
		for (int i = 0; i <= count; i++, produced++) {
			uint32_t *e = (uint32_t *)ring.buf + 16 * (produced & (ring.cqe_cnt - 1));
			e[14] = htobe32(MLX5_OPCODE_SEND << 24 | qp->qp_num);
			e[15] = htobe32((posted - blocks) << 16 | (i < count ? MLX5_CQE_RESP_SEND : MLX5_CQE_REQ) << 4 | !!(produced & ring.cqe_cnt));
		}
		MUST(ibv_poll_cq(cq, count + 1, done) == count + 1 && done[count].wr_id == (uint64_t)count - 1);
	}
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &to);
	printf("= %ld", (to.tv_sec - from.tv_sec) * 1000000000 + to.tv_nsec - from.tv_nsec);
}

static void create_window(void)
{
	MUST(window_count < MAX && (windows[window_count] = ibv_alloc_mw(pd, IBV_MW_TYPE_2)));
	printf("= %u", windows[window_count++]->rkey);
}

static void arm(void)
{
	MUST(!ibv_req_notify_cq(cq, 0));
	printf("=");
}

static void take_event(void)
{
	struct ibv_cq *source;
	void *tag;
	MUST(!ibv_get_cq_event(cq->channel, &source, &tag) && source == cq);
	ibv_ack_cq_events(cq, 1);
	printf("=");
}

static void destroy_qp(void)
{
	MUST(!(errno = ibv_destroy_qp(qps[number()])));
	printf("=");
}

static void *serve(void *unused)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} commands[] = {
		{"start", start}, {"qp", create_qp}, {"modify", modify_qp}, {"destroy", destroy_qp}, {"window", create_window},
		{"send", post_send}, {"recv", post_recv}, {"poll", poll_cq}, {"arm", arm}, {"event", take_event}, {"bench", bench},
		{NULL, NULL},
	};
	char name[16];
	printf("= %ld", (long)arena);
	while (printf("\n"), fflush(stdout), scanf("%15s", name) == 1) {
		int i = 0;
		while (commands[i].name && strcmp(commands[i].name, name))
			i++;
		MUST(commands[i].run);
		commands[i].run();
	}
	return unused;
}

int main(void)
{
	pthread_t thread;
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setstack(&attributes, take(4096, STACK_SIZE), STACK_SIZE);
	MUST(!(errno = pthread_create(&thread, &attributes, serve, NULL)));
	return pthread_join(thread, NULL);
}
