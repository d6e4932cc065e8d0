// Package roce tests RoCE in software as a user meets it: the built command, on
// hosts in network namespaces, judged by scapy, tshark and Soft-RoCE.
package roce
