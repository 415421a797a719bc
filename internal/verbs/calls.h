/* Calls into rdma-core, which Go cannot make through function pointers. */
#ifndef GORDS_CALLS_H
#define GORDS_CALLS_H

#include "abi.h"

typedef struct g_ibv_context g_context;
typedef struct g_rdma_cm_id g_id;

/* X(library, result, name, parameters, arguments) for each symbol that we load.
 * Go calls it as g_<name>. */
#define G_SYMBOLS(X) \
	X(0, struct g_ibv_device **, ibv_get_device_list, (int *n), (n)) \
	X(0, void, ibv_free_device_list, (struct g_ibv_device **l), (l)) \
	X(0, g_context *, ibv_open_device, (struct g_ibv_device *d), (d)) \
	X(0, int, ibv_close_device, (g_context *c), (c)) \
	X(0, int, ibv_query_device, (g_context *c, struct g_ibv_device_attr *a), (c, a)) \
	X(0, int, ibv_query_port, (g_context *c, uint8_t p, struct g_ibv_port_attr *a), (c, p, a)) \
	X(0, int, ibv_query_gid, (g_context *c, uint8_t p, int i, void *gid), (c, p, i, gid)) \
	X(0, void *, ibv_alloc_pd, (g_context *c), (c)) \
	X(0, int, ibv_dealloc_pd, (void *pd), (pd)) \
	X(0, struct g_ibv_mr *, ibv_reg_mr_iova, (void *pd, uintptr_t a, size_t n, uint64_t iova, int rights), (pd, a, n, iova, rights)) \
	X(0, int, ibv_rereg_mr, (struct g_ibv_mr *m, int flags, void *pd, uintptr_t a, size_t n, int rights), (m, flags, pd, a, n, rights)) \
	X(0, int, ibv_get_async_event, (g_context *c, struct g_ibv_async_event *e), (c, e)) \
	X(0, void, ibv_ack_async_event, (struct g_ibv_async_event *e), (e)) \
	X(0, int, ibv_dereg_mr, (struct g_ibv_mr *m), (m)) \
	X(0, struct g_ibv_comp_channel *, ibv_create_comp_channel, (g_context *c), (c)) \
	X(0, int, ibv_destroy_comp_channel, (struct g_ibv_comp_channel *c), (c)) \
	X(0, struct g_ibv_cq *, ibv_create_cq, (g_context *c, int n, void *user, struct g_ibv_comp_channel *ch, int v), (c, n, user, ch, v)) \
	X(0, int, ibv_destroy_cq, (struct g_ibv_cq *q), (q)) \
	X(0, int, ibv_get_cq_event, (struct g_ibv_comp_channel *c, struct g_ibv_cq **q, void **user), (c, q, user)) \
	X(0, void, ibv_ack_cq_events, (struct g_ibv_cq *q, unsigned n), (q, n)) \
	X(0, struct g_ibv_qp *, ibv_create_qp, (void *pd, struct g_ibv_qp_init_attr *a), (pd, a)) \
	X(0, int, ibv_destroy_qp, (struct g_ibv_qp *q), (q)) \
	X(0, int, ibv_modify_qp, (struct g_ibv_qp *q, struct g_ibv_qp_attr *a, int mask), (q, a, mask)) \
	X(1, struct g_rdma_event_channel *, rdma_create_event_channel, (void), ()) \
	X(1, void, rdma_destroy_event_channel, (struct g_rdma_event_channel *c), (c)) \
	X(1, int, rdma_get_cm_event, (struct g_rdma_event_channel *c, struct g_rdma_cm_event **e), (c, e)) \
	X(1, int, rdma_ack_cm_event, (struct g_rdma_cm_event *e), (e)) \
	X(1, int, rdma_create_id, (struct g_rdma_event_channel *c, g_id **id, void *user, int ps), (c, id, user, ps)) \
	X(1, int, rdma_destroy_id, (g_id *id), (id)) \
	X(1, int, rdma_migrate_id, (g_id *id, struct g_rdma_event_channel *c), (id, c)) \
	X(1, int, rdma_notify, (g_id *id, int event), (id, event)) \
	X(1, int, rdma_init_qp_attr, (g_id *id, struct g_ibv_qp_attr *a, int *mask), (id, a, mask)) \
	X(1, int, rdma_set_option, (g_id *id, int level, int name, void *v, size_t n), (id, level, name, v, n)) \
	X(1, int, rdma_bind_addr, (g_id *id, void *a), (id, a)) \
	X(1, int, rdma_listen, (g_id *id, int backlog), (id, backlog)) \
	X(1, int, rdma_resolve_addr, (g_id *id, void *src, void *dst, int ms), (id, src, dst, ms)) \
	X(1, int, rdma_resolve_route, (g_id *id, int ms), (id, ms)) \
	X(1, int, rdma_connect, (g_id *id, struct g_rdma_conn_param *p), (id, p)) \
	X(1, int, rdma_establish, (g_id *id), (id)) \
	X(1, int, rdma_accept, (g_id *id, struct g_rdma_conn_param *p), (id, p)) \
	X(1, int, rdma_reject, (g_id *id, void *data, uint8_t n), (id, data, n)) \
	X(1, int, rdma_disconnect, (g_id *id), (id))

#define G_DECLARE(library, result, name, parameters, arguments) result g_##name parameters;
G_SYMBOLS(G_DECLARE)

/* g_load opens a file as that library of G_SYMBOLS and returns 0. It leaves in
 * text the file's path, or else what went wrong. */
int g_load(int library, const char *file, char *text, size_t size);

/* The data path goes through the device's own table. These return an errno,
 * or for g_poll a count, which is negative on failure. */
int g_post_send(struct g_ibv_qp *qp, struct g_ibv_send_wr *first);
int g_post_recv(struct g_ibv_qp *qp, struct g_ibv_recv_wr *first);
int g_poll(struct g_ibv_cq *cq, int n, struct g_ibv_wc *dst);
int g_arm(struct g_ibv_cq *cq);
int g_bind_mw(struct g_ibv_qp *qp, struct g_ibv_mw *mw, struct g_ibv_mw_bind bind);
int g_dealloc_mw(struct g_ibv_mw *mw);

/* g_alloc_mw makes a window of type 1, or sets errno. */
struct g_ibv_mw *g_alloc_mw(g_context *context, void *pd);

/* g_next_cq takes and acknowledges an event. */
struct g_cq_event {
	struct g_ibv_cq *cq;
	int error;
};
struct g_cq_event g_next_cq(struct g_ibv_comp_channel *channel);

#endif
