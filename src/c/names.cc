// Addresses and keys.
#include "c/bridge.h"

using namespace towline;     // NOLINT(*-using-namespace)
using namespace towline::c;  // NOLINT(*-using-namespace)

towline_code towline_address_from_bytes(const void* bytes, size_t size, towline_address** address) {
  return Create(address, [&] { return Address::FromBytes(BytesAt(bytes, size)); });
}

towline_code towline_address_parse(const char* text, towline_address** address) {
  return Create(address, [&] { return Address::Parse(TextAt(text)); });
}

towline_code towline_address_compact(const towline_address* address, towline_address** compact) {
  return Create(compact, [&] { return Required(address).value.Compact(); });
}

const void* towline_address_bytes(const towline_address* address, size_t* size) {
  return DataOf(Of(address).bytes(), size);
}

size_t towline_address_to_string(const towline_address* address, char* text, size_t capacity) {
  return WriteText(text, capacity, [&] { return Of(address).ToString(); });
}

uint64_t towline_address_worker(const towline_address* address) {
  return Guarded([&] { return static_cast<uint64_t>(Of(address).worker()); });
}

void towline_address_free(towline_address* address) { delete address; }

towline_code towline_key_from_bytes(const void* bytes, size_t size, towline_key** key) {
  return Create(key, [&] { return RemoteKey::FromBytes(BytesAt(bytes, size)); });
}

towline_code towline_key_parse(const char* text, towline_key** key) {
  return Create(key, [&] { return RemoteKey::Parse(TextAt(text)); });
}

const void* towline_key_bytes(const towline_key* key, size_t* size) {
  return DataOf(Of(key).bytes(), size);
}

size_t towline_key_to_string(const towline_key* key, char* text, size_t capacity) {
  return WriteText(text, capacity, [&] { return Of(key).ToString(); });
}

uint64_t towline_key_worker(const towline_key* key) {
  return static_cast<uint64_t>(Of(key).worker());
}

uint64_t towline_key_size(const towline_key* key) { return Of(key).size(); }

void towline_key_free(towline_key* key) { delete key; }
