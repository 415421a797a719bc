/* The parts of rdma-core's binary interface that we use, so that building needs
 * none of its headers. A struct that only the library allocates ends at the
 * last field that we read. A test compares all this with the real headers: a
 * name is theirs behind "g_" or "G_", and fields named pad* are ours. */
#ifndef GORDS_ABI_H
#define GORDS_ABI_H

#include <stddef.h>
#include <stdint.h>

enum {
	G_IBV_QPT_RC = 2,
	G_IBV_MW_TYPE_1 = 1,
	G_IBV_QP_STATE = 1,
	G_IBV_QP_ACCESS_FLAGS = 8,
	G_IBV_QPS_INIT = 1,
	G_IBV_QPS_RTR = 2,
	G_IBV_QPS_RTS = 3,
	G_IBV_QPS_ERR = 6,
	G_IBV_REREG_MR_CHANGE_TRANSLATION = 1,
	G_IBV_REREG_MR_CHANGE_ACCESS = 4,
	G_IBV_EVENT_QP_FATAL = 1,
	G_IBV_EVENT_COMM_EST = 4,
	G_IBV_EVENT_PATH_MIG_ERR = 7,
	G_IBV_PATH_FLAG_GMP = 1,
	G_IBV_PATH_FLAG_PRIMARY = 2,
	G_IBV_PATH_FLAG_BIDIRECTIONAL = 40,
	G_IBV_PORT_ACTIVE = 4,
	G_IBV_LINK_LAYER_ETHERNET = 2,
	G_IBV_TRANSPORT_IWARP = 1,
	G_RDMA_PS_TCP = 262,
	G_RDMA_OPTION_ID = 0,
	G_RDMA_OPTION_ID_TOS = 0,
	G_RDMA_OPTION_ID_ACK_TIMEOUT = 3,
	G_RDMA_OPTION_IB = 1,
	G_RDMA_OPTION_IB_PATH = 1,
	G_RDMA_MAX_RESP_RES = 255,
	G_RDMA_MAX_INIT_DEPTH = 255,
	G_RDMA_CM_EVENT_ADDR_RESOLVED = 0,
	G_RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
	G_RDMA_CM_EVENT_CONNECT_REQUEST = 4,
	G_RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
	G_RDMA_CM_EVENT_UNREACHABLE = 7,
	G_RDMA_CM_EVENT_REJECTED = 8,
	G_RDMA_CM_EVENT_ESTABLISHED = 9,
	G_RDMA_CM_EVENT_DISCONNECTED = 10,
	G_RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
	G_RDMA_CM_EVENT_ADDR_CHANGE = 14,
};

struct g_ibv_device {
	void *pad0[2];
	int node_type;
	int transport_type;
	char name[64];
};

struct g_ibv_context_ops { /* whole */
	void *pad0[7];
	void *alloc_mw;
	void *bind_mw;
	void *dealloc_mw;
	void *pad1;
	void *poll_cq;
	void *req_notify_cq;
	void *pad2[12];
	void *post_send;
	void *post_recv;
	void *pad3[5];
};

struct g_ibv_context {
	struct g_ibv_device *device;
	struct g_ibv_context_ops ops;
	int cmd_fd;
	int async_fd;
	int num_comp_vectors;
};

struct g_ibv_async_event { /* whole */
	uintptr_t element; /* element.qp */
	int event_type;
};

struct g_ibv_device_attr { /* whole */
	char fw_ver[64];
	uint64_t pad0[4];
	int pad1[3];
	int max_qp;
	int max_qp_wr;
	int pad2[4];
	int max_cqe;
	int max_mr;
	int pad3;
	int max_qp_rd_atom;
	int pad4[2];
	int max_qp_init_rd_atom;
	int pad5[16];
	uint8_t pad6[3];
	uint8_t phys_port_cnt;
};

/* The library has added fields to this one, but the symbol that we load fills in
 * only those that it began with. */
struct g_ibv_port_attr {
	int state;
	int max_mtu;
	int active_mtu;
	int gid_tbl_len;
	uint8_t pad0[30];
	uint8_t link_layer;
	uint8_t pad1[5];
};

struct g_ibv_mr {
	void *pad0[4];
	uint32_t handle;
	uint32_t lkey;
	uint32_t rkey;
};

struct g_ibv_mw {
	struct g_ibv_context *context;
	void *pad0;
	uint32_t rkey;
};

struct g_ibv_mw_bind { /* whole */
	uint64_t wr_id;
	uint32_t send_flags;
	struct g_ibv_mr *mr; /* bind_info.mr */
	uint64_t addr; /* bind_info.addr */
	uint64_t length; /* bind_info.length */
	uint32_t mw_access_flags; /* bind_info.mw_access_flags */
};

struct g_ibv_comp_channel {
	struct g_ibv_context *context;
	int fd;
};

struct g_ibv_cq {
	struct g_ibv_context *context;
};

struct g_ibv_qp {
	struct g_ibv_context *context;
	void *pad0[5];
	uint32_t handle;
	uint32_t qp_num;
};

struct g_ibv_qp_cap { /* whole */
	uint32_t max_send_wr;
	uint32_t max_recv_wr;
	uint32_t max_send_sge;
	uint32_t max_recv_sge;
	uint32_t max_inline_data;
};

struct g_ibv_qp_init_attr { /* whole */
	void *qp_context;
	struct g_ibv_cq *send_cq;
	struct g_ibv_cq *recv_cq;
	void *srq;
	struct g_ibv_qp_cap cap;
	int qp_type;
	int sq_sig_all;
};

struct g_ibv_qp_attr { /* whole */
	int qp_state;
	int pad0;
	int path_mtu;
	uint32_t pad1[5];
	uint32_t qp_access_flags;
	uint64_t pad2[10];
	uint8_t pad3[6];
	uint8_t max_rd_atomic;
	uint8_t max_dest_rd_atomic;
	uint8_t min_rnr_timer;
	uint8_t port_num;
	uint8_t timeout;
	uint8_t pad4[13];
};

struct g_ibv_sge { /* whole */
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct g_ibv_send_wr { /* whole */
	uint64_t wr_id;
	struct g_ibv_send_wr *next;
	struct g_ibv_sge *sg_list;
	int num_sge;
	uint32_t opcode;
	uint32_t send_flags;
	uint8_t imm_data[4];
	uint64_t remote_addr; /* wr.rdma.remote_addr */
	uint32_t rkey; /* wr.rdma.rkey */
	uint32_t pad0[19];
};

struct g_ibv_recv_wr { /* whole */
	uint64_t wr_id;
	struct g_ibv_recv_wr *next;
	struct g_ibv_sge *sg_list;
	int num_sge;
};

struct g_ibv_wc { /* whole */
	uint64_t wr_id;
	uint32_t status;
	uint32_t pad0[2];
	uint32_t byte_len;
	uint8_t imm_data[4];
	uint32_t pad1[5];
};

struct g_ibv_sa_path_rec {
	uint8_t dgid[16];
	uint8_t sgid[16];
	uint8_t dlid[2];
	uint8_t slid[2];
	int raw_traffic;
	uint8_t flow_label[4];
	uint8_t hop_limit;
	uint8_t traffic_class;
	int reversible;
	uint8_t pad0[2];
	uint8_t pkey[2];
	uint8_t sl;
	uint8_t mtu_selector;
	uint8_t mtu;
	uint8_t rate_selector;
	uint8_t rate;
	uint8_t packet_life_time_selector;
	uint8_t packet_life_time;
};

struct g_ibv_path_data { /* whole */
	uint32_t flags;
	uint32_t pad0[3];
	uint8_t dgid[16]; /* path.dgid */
	uint8_t sgid[16]; /* path.sgid */
	uint8_t dlid[2]; /* path.dlid */
	uint8_t slid[2]; /* path.slid */
	uint8_t flow_and_hops[4]; /* path.flowlabel_hoplimit */
	uint8_t tclass; /* path.tclass */
	uint8_t reversible_numpath; /* path.reversible_numpath */
	uint8_t pkey[2]; /* path.pkey */
	uint8_t class_and_level[2]; /* path.qosclass_sl */
	uint8_t mtu; /* path.mtu */
	uint8_t rate; /* path.rate */
	uint8_t packetlifetime; /* path.packetlifetime */
	uint8_t pad1[7];
};

struct g_rdma_event_channel {
	int fd;
};

struct g_rdma_cm_id {
	struct g_ibv_context *verbs;
	void *pad0[3];
	uint8_t src[128]; /* route.addr.src_storage */
	uint8_t dst[128]; /* route.addr.dst_storage */
	uint8_t sgid[16]; /* route.addr.addr.ibaddr.sgid */
	uint8_t dgid[16]; /* route.addr.addr.ibaddr.dgid */
	uint64_t pad1;
	struct g_ibv_sa_path_rec *path_rec; /* route.path_rec */
	uint64_t pad2;
	int ps;
	uint8_t port_num;
};

struct g_rdma_conn_param { /* whole */
	void *private_data;
	uint8_t private_data_len;
	uint8_t responder_resources;
	uint8_t initiator_depth;
	uint8_t flow_control;
	uint8_t retry_count;
	uint8_t rnr_retry_count;
	uint8_t srq;
	uint32_t qp_num;
};

struct g_rdma_cm_event {
	struct g_rdma_cm_id *id;
	struct g_rdma_cm_id *listen_id;
	int event;
	int status;
	struct g_rdma_conn_param conn; /* param.conn */
};

#endif
