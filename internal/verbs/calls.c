//go:build linux && !gords_portable && cgo

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>

#include "calls.h"

#define G_DEFINE(library, result, name, parameters, arguments) \
	static result(*p_##name) parameters; \
	result g_##name parameters { return p_##name arguments; }
G_SYMBOLS(G_DEFINE)

int g_load(int wanted, const char *file, char *text, size_t size)
{
	void *handle = dlopen(file, RTLD_NOW);
	if (!handle)
		goto failed;

#define G_FIND(library, result, name, parameters, arguments) \
	if (library == wanted && !(p_##name = dlsym(handle, #name))) \
		goto failed;
	G_SYMBOLS(G_FIND)

	struct link_map *map;
	snprintf(text, size, "%s", dlinfo(handle, RTLD_DI_LINKMAP, &map) ? file : map->l_name);
	return 0;

failed:
	snprintf(text, size, "%s", dlerror());
	if (handle)
		dlclose(handle);
	return -1;
}

/* Drivers report failure as an errno, as its negation, or as -1 with errno set. */
static int error_of(int result)
{
	if (result == -1 && errno)
		return errno;
	return result < 0 ? -result : result;
}

int g_post_send(struct g_ibv_qp *qp, struct g_ibv_send_wr *first)
{
	int (*post)(void *, void *, void **) = qp->context->ops.post_send;
	void *bad;
	return error_of(post(qp, first, &bad));
}

int g_post_recv(struct g_ibv_qp *qp, struct g_ibv_recv_wr *first)
{
	int (*post)(void *, void *, void **) = qp->context->ops.post_recv;
	void *bad;
	return error_of(post(qp, first, &bad));
}

int g_poll(struct g_ibv_cq *cq, int n, struct g_ibv_wc *dst)
{
	int (*poll)(void *, int, void *) = cq->context->ops.poll_cq;
	return poll(cq, n, dst);
}

int g_arm(struct g_ibv_cq *cq)
{
	int (*arm)(void *, int) = cq->context->ops.req_notify_cq;
	return error_of(arm(cq, 0));
}

struct g_ibv_mw *g_alloc_mw(g_context *context, void *pd)
{
	struct g_ibv_mw *(*alloc)(void *, int) = context->ops.alloc_mw;
	if (!alloc) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	return alloc(pd, G_IBV_MW_TYPE_1);
}

int g_bind_mw(struct g_ibv_qp *qp, struct g_ibv_mw *mw, struct g_ibv_mw_bind bind)
{
	int (*post)(void *, void *, void *) = mw->context->ops.bind_mw;
	return error_of(post(qp, mw, &bind));
}

int g_dealloc_mw(struct g_ibv_mw *mw)
{
	int (*dealloc)(void *) = mw->context->ops.dealloc_mw;
	return error_of(dealloc(mw));
}

struct g_cq_event g_next_cq(struct g_ibv_comp_channel *channel)
{
	struct g_cq_event event = {0};
	void *user;
	errno = 0;
	if (p_ibv_get_cq_event(channel, &event.cq, &user))
		return (struct g_cq_event){.error = errno ? errno : EIO};
	p_ibv_ack_cq_events(event.cq, 1);
	return event;
}
