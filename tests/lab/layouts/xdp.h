/* specs/xdp.toml in the terms of the kernel's headers. */
#include <endian.h>
#include <netinet/in.h>

#include <linux/bpf.h>
#include <linux/ethtool.h>
#include <linux/if_ether.h>
#include <linux/if_xdp.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/neighbour.h>
#include <linux/rtnetlink.h>
#include <linux/udp.h>

#include "probe.h"

#define MEMBER(entry, field, member) FIELD(entry, field, e->member)
#define ARRAY(entry, field, member) \
  BYTES(entry, field, offsetof(entry##_t, member), sizeof(((entry##_t *)0)->member))

ENTRY(descriptor, struct xdp_desc)
MEMBER(descriptor, address, addr)
MEMBER(descriptor, length, len)

ENTRY(buffer, __u64)
FIELD(buffer, address, *e)

VALUE(ether_type, ipv4, ETH_P_IP)
VALUE(ether_type, ipv6, ETH_P_IPV6)
VALUE(protocol, udp, IPPROTO_UDP)

ENTRY(ethernet, struct ethhdr)
ARRAY(ethernet, destination, h_dest)
ARRAY(ethernet, source, h_source)
FIELD(ethernet, ether_type, be16toh(e->h_proto))

/* The masks are RFC 791's; the kernel does not export its own. */
ENTRY(ipv4, struct iphdr)
MEMBER(ipv4, version, version)
MEMBER(ipv4, header_words, ihl)
FIELD(ipv4, length, be16toh(e->tot_len))
FIELD(ipv4, dont_fragment, !!(be16toh(e->frag_off) & 0x4000))
FIELD(ipv4, fragment, be16toh(e->frag_off) & 0x3fff)
MEMBER(ipv4, hop_limit, ttl)
MEMBER(ipv4, protocol, protocol)
ARRAY(ipv4, checksum, check)
ARRAY(ipv4, source, saddr)
ARRAY(ipv4, destination, daddr)

ENTRY(ipv6, struct ipv6hdr)
MEMBER(ipv6, version, version)
FIELD(ipv6, length, be16toh(e->payload_len))
MEMBER(ipv6, protocol, nexthdr)
MEMBER(ipv6, hop_limit, hop_limit)
ARRAY(ipv6, source, saddr)
ARRAY(ipv6, destination, daddr)

ENTRY(udp, struct udphdr)
FIELD(udp, source, be16toh(e->source))
FIELD(udp, destination, be16toh(e->dest))
FIELD(udp, length, be16toh(e->len))
ARRAY(udp, checksum, check)

VALUE(opcode, load_8, BPF_LDX | BPF_MEM | BPF_B)
VALUE(opcode, load_16, BPF_LDX | BPF_MEM | BPF_H)
VALUE(opcode, load_32, BPF_LDX | BPF_MEM | BPF_W)
VALUE(opcode, load_wide, BPF_LD | BPF_IMM | BPF_DW)
VALUE(opcode, copy, BPF_ALU64 | BPF_MOV | BPF_X)
VALUE(opcode, set, BPF_ALU64 | BPF_MOV | BPF_K)
VALUE(opcode, add, BPF_ALU64 | BPF_ADD | BPF_K)
VALUE(opcode, mask, BPF_ALU64 | BPF_AND | BPF_K)
VALUE(opcode, to_big_endian, BPF_ALU | BPF_END | BPF_TO_BE)
VALUE(opcode, jump_if_above_register, BPF_JMP | BPF_JGT | BPF_X)
VALUE(opcode, jump_if_above, BPF_JMP | BPF_JGT | BPF_K)
VALUE(opcode, jump_unless_equal_32, BPF_JMP32 | BPF_JNE | BPF_K)
VALUE(opcode, call, BPF_JMP | BPF_CALL)
VALUE(opcode, exit, BPF_JMP | BPF_EXIT)

VALUE(command, map_create, BPF_MAP_CREATE)
VALUE(command, map_update, BPF_MAP_UPDATE_ELEM)
VALUE(command, program_load, BPF_PROG_LOAD)
VALUE(command, link_create, BPF_LINK_CREATE)
VALUE(command, link_detach, BPF_LINK_DETACH)

VALUE(bpf, socket_map, BPF_MAP_TYPE_XSKMAP)
VALUE(bpf, xdp_program, BPF_PROG_TYPE_XDP)
VALUE(bpf, xdp_attachment, BPF_XDP)
VALUE(attach_mode, any, 0)
VALUE(attach_mode, generic, XDP_FLAGS_SKB_MODE)
VALUE(bpf, has_fragments, BPF_F_XDP_HAS_FRAGS)
VALUE(bpf, map_descriptor, BPF_PSEUDO_MAP_FD)
VALUE(bpf, redirect_map, BPF_FUNC_redirect_map)
VALUE(bpf, pass, XDP_PASS)

ENTRY(instruction, struct bpf_insn)
MEMBER(instruction, opcode, code)
MEMBER(instruction, target, dst_reg)
MEMBER(instruction, source, src_reg)
FIELD(instruction, offset, (uint16_t)e->off)
FIELD(instruction, immediate, (uint32_t)e->imm)

ENTRY(context, struct xdp_md)
MEMBER(context, start, data)
MEMBER(context, end, data_end)
MEMBER(context, queue, rx_queue_index)

/* A request is the start of the union, up to the first member that it leaves zero. */
#define REQUEST(entry, first_unused)                                 \
  typedef union bpf_attr entry##_t;                                  \
  static void entry_##entry(size_t size) {                           \
    judge(#entry, size == offsetof(union bpf_attr, first_unused));   \
  }

REQUEST(map_create, map_flags)
MEMBER(map_create, kind, map_type)
MEMBER(map_create, key_size, key_size)
MEMBER(map_create, value_size, value_size)
MEMBER(map_create, entries, max_entries)

REQUEST(map_update, flags)
MEMBER(map_update, map, map_fd)
MEMBER(map_update, key, key)
MEMBER(map_update, value, value)

REQUEST(program_load, prog_ifindex)
MEMBER(program_load, kind, prog_type)
MEMBER(program_load, count, insn_cnt)
MEMBER(program_load, instructions, insns)
MEMBER(program_load, licence, license)
MEMBER(program_load, flags, prog_flags)
ARRAY(program_load, name, prog_name)

REQUEST(link_create, link_create.target_btf_id)
MEMBER(link_create, program, link_create.prog_fd)
MEMBER(link_create, interface, link_create.target_ifindex)
MEMBER(link_create, attachment, link_create.attach_type)
MEMBER(link_create, mode, link_create.flags)

VALUE(ethtool, rings, ETHTOOL_GRINGPARAM)
VALUE(ethtool, channels, ETHTOOL_GCHANNELS)
ENTRY(rings, struct ethtool_ringparam)
FIELD(rings, question, e->cmd)
FIELD(rings, receiving, e->rx_pending)
ENTRY(channels, struct ethtool_channels)
FIELD(channels, question, e->cmd)
FIELD(channels, receiving, e->rx_count)
FIELD(channels, combined, e->combined_count)

ENTRY(route_query, struct rtmsg)
MEMBER(route_query, family, rtm_family)
MEMBER(route_query, destination_bits, rtm_dst_len)
MEMBER(route_query, source_bits, rtm_src_len)
MEMBER(route_query, kind, rtm_type)

ENTRY(neighbour_query, struct ndmsg)
MEMBER(neighbour_query, family, ndm_family)
FIELD(neighbour_query, interface, (uint32_t)e->ndm_ifindex)
MEMBER(neighbour_query, state, ndm_state)
