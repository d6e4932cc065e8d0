package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
)

// realOptions are those that the modules have in any of Lustre 2.12 to 2.17 and master.
var realOptions = map[string][]string{
	"lnet": strings.Fields(`accept accept_backlog accept_port accept_port_bulk accept_timeout alive_router_check_interval
		auto_down avoid_asym_router_failure check_routers_before_use config_on_load cpu_npartitions cpu_pattern
		dead_router_check_interval enable_sysctl_setup forwarding ip2nets large_router_buffers live_router_check_interval
		lnet_drop_asym_route lnet_health_sensitivity lnet_interfaces_max lnet_max_recovery_ping_interval lnet_numa_range
		lnet_peer_discovery_disabled lnet_recovery_interval lnet_recovery_limit lnet_response_tracking lnet_retry_count
		lnet_transaction_timeout local_nid_dist_zero lock_prim_nid networks peer_buffer_credits portal_rotor
		rnet_htable_size router_ping_timeout router_sensitivity_percentage routes small_router_buffers
		tiny_router_buffers use_tcp_bonding`),
	"ksocklnd": strings.Fields(`backoff_init backoff_max conns_per_peer credits eager_ack enable_csum enable_irq_affinity
		inject_csum_error keepalive keepalive_count keepalive_idle keepalive_intvl max_reconnectms min_bulk min_reconnectms
		nagle nconnds nconnds_max nonblk_zcack nscheds peer_buffer_credits peer_credits peer_timeout protocol round_robin
		rx_buffer_size skip_mr_route_setup sock_timeout tos tx_buffer_size typed_conns zc_min_payload zc_recv
		zc_recv_min_nfrags`),
	"ko2iblnd": strings.Fields(`cksum concurrent_sends conns_per_peer credits dev_failover fmr_cache fmr_flush_trigger
		fmr_pool_size ib_mtu ipif_name keepalive map_on_demand nscheds ntx peer_buffer_credits peer_credits
		peer_credits_hiw peer_timeout require_privileged_port retry_count rnr_retry_count service timeout tos
		use_fastreg_gaps use_privileged_port wrq_sge`),
}

var (
	modules = []string{"lnet", "ksocklnd", "ko2iblnd"}
	// otherLNDKeys are the tunables that lnetctl writes for kfi and efa networks.
	otherLNDKeys = []string{"auth_key", "prov_major_version", "prov_minor_version", "traffic_class", "traffic_class_num", "nqps"}
)

// isReal reports whether a kernel has the option, and otherwise warns.
func (b *builder) isReal(o option) bool {
	if slices.Contains(realOptions[o.module], o.name) {
		return true
	}
	hint := suggest(o.name, realOptions[o.module])
	owners := slices.DeleteFunc(slices.Clone(modules), func(m string) bool { return !slices.Contains(realOptions[m], o.name) })
	if slices.Contains(realOptions[o.module], "lnet_"+o.name) {
		hint = "; lnet_" + o.name + " is likely meant"
	} else if len(owners) > 0 {
		hint = "; it belongs to " + strings.Join(owners, " or ")
	}
	b.warnf(o.line, "%s has no option %s, so a kernel ignores it too%s", o.module, escape.Quote(o.name), hint)
	return false
}

// suggest names the known word that is a few slips away from word, as the end of a sentence.
func suggest(word string, known []string) string {
	best, least := "", min(len(word)/3, 3)+1
	for _, k := range known {
		if gap := len(k) - len(word); gap < least && -gap < least {
			if d := editDistance(word, k); d < least {
				best, least = k, d
			}
		}
	}
	if best == "" {
		return ""
	}
	return fmt.Sprintf("; %s is likely meant", best)
}

// editDistance is Levenshtein's.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

func keyNames(table []key) (names []string) {
	for _, k := range table {
		names = append(names, k.name)
	}
	return names
}
